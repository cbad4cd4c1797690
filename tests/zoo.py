"""Small random-weight pipelines of the real diffusers classes, each with a call that suits it."""

import diffusers as d
import numpy as np
import torch
import transformers as t
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = "<pad> </s> <unk> a the red green blue cat dog sits runs describe this picture in detail".split()  # noqa: SIM905
BUILDERS = {}
RELATIVES = {}
APART = {}


def register(builder):
    BUILDERS[builder.__name__] = builder
    return builder


def contract_only(builder):
    """For a near relative of another, which the slower suites leave out."""
    RELATIVES[builder.__name__] = builder
    return builder


def register_apart(builder):
    APART[builder.__name__] = builder
    return builder


def blocks_of(block):
    inner = [] if block is None else [each for sub in block.sub_blocks.values() for each in blocks_of(sub)]
    return [block] if hasattr(block, "loop_step") else inner


def build(name, dtype=torch.float32, **options):
    torch.manual_seed(0)
    pipe, call = (BUILDERS | RELATIVES | APART)[name](**options)
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            torch.nn.Module.to(part.eval(), dtype)
    for owner in [pipe, *blocks_of(vars(pipe).get("_blocks"))]:
        owner.set_progress_bar_config(disable=True)
    call = {k: v.to(dtype) if torch.is_tensor(v) and v.is_floating_point() else v for k, v in call.items()}
    steps = {} if "pyramid_num_inference_steps_list" in call else {"num_inference_steps": 8}
    return pipe, {"seed": 0, "output_type": "np", **steps, **call}


def tokenizer(length=8, chats=True):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    if chats:
        special["chat_template"] = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return t.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=length, **special)


def picture(size=16, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size, size, 3), dtype=np.uint8))


def embeds(**extra):
    return {"prompt_embeds": torch.randn(1, 6, 16), "negative_prompt_embeds": torch.randn(1, 6, 16)} | extra


def pooled():
    return {"pooled_prompt_embeds": torch.randn(1, 16), "negative_pooled_prompt_embeds": torch.randn(1, 16)}


def masks(suffix="attention_mask"):
    return {f"{side}prompt_{suffix}": torch.ones(1, 6, dtype=torch.long) for side in ("", "negative_")}


SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 12}
SIZE = {"height": 16, "width": 16}
NO_TEXT = {"text_encoder": None, "tokenizer": None}
NO_TEXT_2 = {**NO_TEXT, "text_encoder_2": None, "tokenizer_2": None}


def clip_text(model=t.CLIPTextModel):
    return model(t.CLIPTextConfig(**TEXT, projection_dim=16))


def umt5():
    return t.UMT5EncoderModel(t.UMT5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2))


def t5():
    return t.T5EncoderModel(t.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2))


def qwen3():
    return t.Qwen3Model(t.Qwen3Config(**TEXT, num_key_value_heads=1, head_dim=8))


def gemma(**options):
    return t.Gemma2Model(t.Gemma2Config(**TEXT, num_key_value_heads=1, head_dim=8, sliding_window=12, **options))


def qwen_vl():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = t.Qwen2_5_VLConfig(
        text_config={**TEXT, "num_key_value_heads": 1, "rope_parameters": rope},
        vision_config={**vision, "patch_size": 2, "window_size": 8, "fullatt_block_indexes": [0]},
        image_token_id=30,
        video_token_id=29,
        vision_start_token_id=28,
    )
    return t.Qwen2_5_VLForConditionalGeneration(config)


def image_vae(model=d.AutoencoderKL, **options):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return model(
        **blocks, block_out_channels=(8, 8), norm_num_groups=4, latent_channels=4, layers_per_block=1, **options
    )


def video_vae(model=d.AutoencoderKLWan):
    stats = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    return model(base_dim=3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **stats)


UNET = {
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
    "cross_attention_dim": 16,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
}


def unet(**options):
    return d.UNet2DConditionModel(**UNET | options, sample_size=8, up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"))


def flow():
    return d.FlowMatchEulerDiscreteScheduler()


@register
def ddim():
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    model = d.UNet2DModel(8, **blocks, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4)
    return d.DDIMPipeline(model, d.DDIMScheduler()), {}


@register
def sd(pipeline=d.StableDiffusionPipeline, **parts):
    scheduler = d.DDIMScheduler(clip_sample=False, steps_offset=1, beta_end=0.005)
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    text = {"text_encoder": clip_text(), "tokenizer": tokenizer()}
    return pipeline(vae=image_vae(), unet=unet(), scheduler=scheduler, **text, **unchecked, **parts), {
        "prompt": "a red cat"
    }


@register
def sd_img2img():
    pipe, call = sd(d.StableDiffusionImg2ImgPipeline)
    return pipe, {**call, "image": picture(), "strength": 0.5, "num_inference_steps": 16}


@register
def sd_inpaint():
    pipe, call = sd(d.StableDiffusionInpaintPipeline)
    mask = Image.new("L", (16, 16))
    mask.paste(255, (8, 0, 16, 16))
    return pipe, {**call, "image": picture(), "mask_image": mask}


@register
def sd_controlnet():
    controlnet = d.ControlNetModel(**UNET, conditioning_embedding_out_channels=(4, 8))
    for weight in controlnet.parameters():  # it starts with zero layers, which would hide it
        torch.nn.init.normal_(weight, std=0.2)
    pipe, call = sd(d.StableDiffusionControlNetPipeline, controlnet=controlnet)
    return pipe, {**call, "image": picture()}


@register
def sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    model = unet(**added, projection_class_embeddings_input_dim=40, cross_attention_dim=32)
    text = (clip_text(), clip_text(t.CLIPTextModelWithProjection), tokenizer(), tokenizer())
    return d.StableDiffusionXLPipeline(image_vae(), *text, model, d.EulerDiscreteScheduler()), {"prompt": "a red cat"}


@register
def pixart():
    sizes = {"cross_attention_dim": 24, "caption_channels": 16, "sample_size": 8, "norm_num_groups": 4}
    model = d.PixArtTransformer2DModel(**HEADS, **sizes, num_layers=2, use_additional_conditions=False)
    pipe = d.PixArtSigmaPipeline(
        **NO_TEXT, vae=image_vae(), transformer=model, scheduler=d.DPMSolverMultistepScheduler()
    )
    return pipe, embeds(**masks(), **SIZE, negative_prompt=None, use_resolution_binning=False)


@register
def sana():
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 12, "cross_attention_dim": 24}
    sizes = {"in_channels": 4, "out_channels": 4, "caption_channels": 16, "sample_size": 8}
    model = d.SanaTransformer2DModel(**HEADS, **cross, **sizes, num_layers=2, qk_norm="rms_norm_across_heads")
    coders = {
        f"{side}_{name}": value
        for side in ("encoder", "decoder")
        for name, value in [("block_out_channels", (8, 8)), ("layers_per_block", (1, 1)), ("qkv_multiscales", ((), ()))]
    }
    vae = d.AutoencoderDC(latent_channels=4, **coders)
    scheduler = d.DPMSolverMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    call = {"prompt": "a red cat", "height": 32, "width": 32, "use_resolution_binning": False, "max_sequence_length": 8}
    instruction = ["describe this picture in detail " * 8]
    words = tokenizer(chats=False)  # as when the files in tests/saved were made
    return d.SanaPipeline(words, gemma(), vae, model, scheduler), {
        **call,
        "complex_human_instruction": instruction,
    }


@register
def sd3():
    sizes = {"joint_attention_dim": 16, "caption_projection_dim": 24, "pooled_projection_dim": 16}
    model = d.SD3Transformer2DModel(**HEADS, **sizes, sample_size=8, in_channels=4, out_channels=4, num_layers=2)
    parts = {**NO_TEXT_2, "text_encoder_3": None, "tokenizer_3": None}
    pipe = d.StableDiffusion3Pipeline(model, flow(), image_vae(shift_factor=0.1), **parts)
    # Skip-layer guidance adds a half-batch call on some steps.
    return pipe, embeds(**pooled(), **SIZE, skip_guidance_layers=[0], skip_layer_guidance_stop=0.3)


@register
def flux(encoders=False):
    sizes = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (4, 4, 4), **HEADS}
    model = d.FluxTransformer2DModel(**sizes, in_channels=16, num_layers=1, num_single_layers=1, guidance_embeds=True)
    scheduler = d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    if encoders:
        encoder = t5()
        text = (clip_text(), tokenizer(), encoder, tokenizer())
        return d.FluxPipeline(scheduler, image_vae(shift_factor=0.1), *text, model), {"max_sequence_length": 8, **SIZE}
    pipe = d.FluxPipeline(scheduler, image_vae(shift_factor=0.1), **NO_TEXT_2, transformer=model)
    return pipe, embeds(**pooled(), **SIZE, true_cfg_scale=2.0)


@register
def flux2():
    sizes = {"joint_attention_dim": 16, "timestep_guidance_channels": 16, "axes_dims_rope": (2, 2, 4, 4)}
    model = d.Flux2Transformer2DModel(**HEADS, **sizes, in_channels=16, num_layers=1, num_single_layers=1)
    pipe = d.Flux2Pipeline(flow(), image_vae(d.AutoencoderKLFlux2), **NO_TEXT, transformer=model)
    return pipe, {"prompt_embeds": torch.randn(1, 6, 16), **SIZE}


@register
def qwen_image():
    sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 4)}
    model = d.QwenImageTransformer2DModel(**HEADS, **sizes, num_layers=2)
    pipe = d.QwenImagePipeline(flow(), video_vae(d.AutoencoderKLQwenImage), qwen_vl(), tokenizer(), model)
    return pipe, {"prompt": "a red cat sits " * 2, "negative_prompt": "a dog runs", "height": 32, "width": 32}


@register
def z_image():
    sizes = {"dim": 24, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16, "axes_dims": [4, 4, 4]}
    model = d.ZImageTransformer2DModel(**sizes, in_channels=4, n_layers=1, n_refiner_layers=1, axes_lens=[128, 32, 32])
    for token in (model.x_pad_token, model.cap_pad_token):  # the constructor may leave them uninitialised
        torch.nn.init.normal_(token)
    pipe = d.ZImagePipeline(flow(), image_vae(shift_factor=0.1), **NO_TEXT, transformer=model)
    return pipe, {name: list(value) for name, value in embeds().items()} | SIZE


WAN = {**HEADS, "in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32, "num_layers": 2}
VIDEO = {"prompt": "a red cat", "num_frames": 5, "max_sequence_length": 8, **SIZE}


def wan_parts():
    scheduler = d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    return {"tokenizer": tokenizer(), "text_encoder": umt5(), "vae": video_vae(), "scheduler": scheduler}


@register
def wan(**parts):
    return d.WanPipeline(**wan_parts(), transformer=d.WanTransformer3DModel(**WAN, rope_max_seq_len=32), **parts), VIDEO


@register
def wan_i2v():
    model = d.WanTransformer3DModel(
        **WAN | {"in_channels": 12}, image_dim=16, added_kv_proj_dim=24, rope_max_seq_len=32
    )
    encoder = t.CLIPVisionModel(t.CLIPVisionConfig(**SMALL, image_size=16, patch_size=8))
    processor = t.CLIPImageProcessorPil(crop_size=16, size=16)
    pipe = d.WanImageToVideoPipeline(**wan_parts(), transformer=model, image_encoder=encoder, image_processor=processor)
    return pipe, {**VIDEO, "image": picture(), "max_sequence_length": 512}


@register
def wan22():
    return wan(transformer_2=d.WanTransformer3DModel(**WAN, rope_max_seq_len=32), boundary_ratio=0.8)


@register
def cogvideox():
    sizes = {"text_embed_dim": 16, "time_embed_dim": 8, "sample_width": 2, "sample_height": 2, "sample_frames": 5}
    model = d.CogVideoXTransformer3DModel(2, 16, 4, 4, **sizes, num_layers=1, max_text_seq_length=6)
    vae = d.AutoencoderKLCogVideoX(
        block_out_channels=(4,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    pipe = d.CogVideoXPipeline(**NO_TEXT, vae=vae, transformer=model, scheduler=d.CogVideoXDPMScheduler())
    return pipe, embeds(**SIZE, num_frames=5)


@register
def ltx():
    model = d.LTXVideoTransformer3DModel(4, 4, **HEADS, cross_attention_dim=24, num_layers=1, caption_channels=16)
    coders = {
        f"{side}{name}": value
        for side in ("", "decoder_")
        for name, value in [
            ("block_out_channels", (8,) * 4),
            ("layers_per_block", (1,) * 5),
            ("spatio_temporal_scaling", (True, True, False, False)),
        ]
    }
    pipe = d.LTXPipeline(
        flow(), d.AutoencoderKLLTXVideo(latent_channels=4, patch_size=1, **coders), **NO_TEXT, transformer=model
    )
    return pipe, embeds(**masks(), height=32, width=32, num_frames=5)


@register
def hunyuan_video():
    sizes = {"text_embed_dim": 16, "pooled_projection_dim": 16, "rope_axes_dim": (4, 4, 4)}
    model = d.HunyuanVideoTransformer3DModel(
        4, 4, **HEADS, **sizes, num_layers=1, num_single_layers=1, num_refiner_layers=1
    )
    vae = d.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
    )
    llama = t.LlamaModel(t.LlamaConfig(**TEXT))
    pipe = d.HunyuanVideoPipeline(llama, tokenizer(), model, vae, flow(), clip_text(), tokenizer())
    return pipe, {**VIDEO, "prompt_template": {"template": "describe this picture " * 12 + "{}", "crop_start": 36}}


@register
def helios(pipeline=d.HeliosPipeline, stages=1):
    scheduler = d.HeliosScheduler(stages=stages, stage_range=[i / stages for i in range(stages + 1)], gamma=0.33)
    parts = {
        **wan_parts(),
        "scheduler": scheduler,
        "transformer": d.HeliosTransformer3DModel(**WAN, rope_dim=(4, 4, 4)),
    }
    return pipeline(**parts), {**VIDEO, "num_frames": 10, "num_latent_frames_per_chunk": 2, "history_sizes": [4, 2, 1]}


@register
def helios_pyramid():
    pipe, call = helios(d.HeliosPyramidPipeline, stages=2)
    return pipe, {**call, "height": 32, "width": 32, "pyramid_num_inference_steps_list": [8, 8]}


@contract_only
def helios_distilled():
    parts, call = helios_pyramid()
    scheduler = d.HeliosDMDScheduler(stages=2, stage_range=[0, 0.5, 1], gamma=0.33)
    pipe = d.HeliosPyramidPipeline(**parts.components | {"scheduler": scheduler}, is_distilled=True)
    return pipe, {**call, "guidance_scale": 1.0}


def flux_variant(pipeline, **sizes):
    pipe, call = flux(encoders=True)
    config = {name: value for name, value in pipe.transformer.config.items() if name[0] != "_"}
    parts = {name: part for name, part in pipe.components.items() if part is not None}
    model = d.FluxTransformer2DModel(**config | sizes)
    return pipeline(**parts | {"transformer": model}), {**call, "prompt": "a red cat", "image": picture()}


@contract_only
def flux_kontext():
    pipe, call = flux_variant(d.FluxKontextPipeline)
    return pipe, {**call, "max_area": 256, "_auto_resize": False}


@contract_only
def flux_fill():
    pipe, call = flux_variant(d.FluxFillPipeline, in_channels=48, out_channels=16)
    return pipe, {**call, "mask_image": sd_inpaint()[1]["mask_image"]}


class EditProcessor:
    """Stands in for Qwen2-VL's, which needs torchvision: an image becomes four patches and one token."""

    def __call__(self, text, images, **options):
        tokens = tokenizer()(text, return_tensors="pt", padding=True)
        tokens["input_ids"][:, -3:-1] = torch.tensor([28, 30])
        patches = torch.tensor(np.array(images.resize((4, 8)))).reshape(4, 24) / 255
        return t.BatchFeature({**tokens, "pixel_values": patches, "image_grid_thw": torch.tensor([[1, 2, 2]])})


@contract_only
def qwen_image_edit():
    parts, call = qwen_image()
    stats = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    # The pipeline enlarges its image to a megapixel, so this shrinks it 64 times.
    vae = d.AutoencoderKLQwenImage(2, 4, [1] * 7, 0, temperal_downsample=[False] * 6, **stats)
    for weight in vae.decoder.parameters():
        if weight.ndim > 3 and weight.shape[1:].numel() > 1:
            torch.nn.init.kaiming_normal_(weight, nonlinearity="linear")  # or the latent fades out on its way up
    pipe = d.QwenImageEditPipeline(**parts.components | {"vae": vae}, processor=EditProcessor())
    return pipe, {**call, "image": picture(), "height": 128, "width": 128}


@contract_only
def wan_vace():
    model = d.WanVACETransformer3DModel(**WAN, rope_max_seq_len=32, vace_layers=[0], vace_in_channels=72)
    return d.WanVACEPipeline(**wan_parts(), transformer=model), VIDEO


@contract_only
def hunyuan_video_15():
    sizes = {"text_embed_dim": 16, "text_embed_2_dim": 16, "image_embed_dim": 8, "rope_axes_dim": (4, 4, 4)}
    model = d.HunyuanVideo15Transformer3DModel(9, 4, **HEADS, **sizes, num_layers=2, num_refiner_layers=1)
    vae = d.AutoencoderKLHunyuanVideo15(3, 3, 4, (8, 8), 1, spatial_compression_ratio=2, temporal_compression_ratio=2)
    text = {"text_encoder_2": t5(), "tokenizer_2": tokenizer(), "tokenizer": tokenizer()}
    text["text_encoder"] = qwen_vl().model.language_model
    pipe = d.HunyuanVideo15Pipeline(
        **text, transformer=model, vae=vae, scheduler=flow(), guider=d.ClassifierFreeGuidance(4)
    )
    vars(pipe).update(tokenizer_max_length=24, prompt_template_encode_start_idx=8, vision_num_semantic_tokens=2)
    pipe.system_message = "describe this picture in detail " * 2
    return pipe, {"prompt": "a red cat", "num_frames": 3, "height": 8, "width": 8}


def modular(blocks, standard, *dropped):
    """The parts of a standard pipeline, under modular blocks."""
    parts, call = standard
    pipe = blocks.init_pipeline()
    wanted = pipe.pretrained_component_names
    pipe.update_components(**{name: part for name, part in parts.components.items() if name in wanted and part})
    return pipe, {name: value for name, value in call.items() if name not in dropped}


@register
def modular_wan():
    return modular(d.WanBlocks(), wan())


@contract_only
def modular_helios():
    return modular(d.HeliosAutoBlocks(), helios())


@register
def modular_flux():
    pipe, call = modular(d.FluxAutoBlocks(), flux(encoders=True))
    return pipe, {**call, "prompt": "a red cat"}


@contract_only
def modular_qwen_image():
    return modular(d.QwenImageAutoBlocks(), qwen_image())


@contract_only
def modular_sdxl():
    pipe, call = modular(d.StableDiffusionXLAutoBlocks(), sdxl())
    return pipe, {**call, **SIZE}


@contract_only
def anima():
    sizes = {"text_embed_dim": 16, "adaln_lora_dim": 4, "max_size": (4, 16, 16), "extra_pos_embed_type": None}
    sizes["concat_padding_mask"] = False  # which needs torchvision
    pipe = d.AnimaAutoBlocks().init_pipeline()
    pipe.update_components(
        text_encoder=qwen3(),
        tokenizer=tokenizer(),
        t5_tokenizer=tokenizer(),
        text_conditioner=d.AnimaTextConditioner(16, 16, 16, 1, 2, target_vocab_size=32, min_sequence_length=8),
        transformer=d.CosmosTransformer3DModel(4, 4, **HEADS, **sizes, num_layers=2),
        vae=video_vae(d.AutoencoderKLQwenImage),
        scheduler=flow(),
    )
    return pipe, {"prompt": "a red cat", "height": 32, "width": 32}


class TextProcessor:
    """What a vision-language processor does for text alone. The real ones need torchvision."""

    def __init__(self):
        self.tokenizer = tokenizer()

    def apply_chat_template(self, *args, **kwargs):
        return self.tokenizer.apply_chat_template(*args, **kwargs)


@contract_only
def flux3():
    sizes = {"joint_attention_dim": 32, "timestep_channels": 16, "axes_dims_rope": (2, 2, 4, 4)}
    blocks = d.Flux3AutoBlocks()
    blocks.sub_blocks.pop("prompt_upsampler")
    pipe = blocks.init_pipeline()
    model = d.Flux3Transformer2DModel(16, 16, 1, 2, **HEADS, **sizes)
    pipe.update_components(text_encoder=qwen3(), transformer=model, vae=image_vae(d.AutoencoderKLFlux2))
    pipe.tokenizer = TextProcessor()
    call = {"prompt": "a red cat sits " * 2, "negative_prompt": "a dog", "max_sequence_length": 8}
    return pipe, {**call, "text_encoder_out_layers": (1, 2), **SIZE}


def with_text_encoders(name):
    """For those whose usual call has embeddings: the same pipeline, with encoders, and a call with a prompt."""
    pipe, call = build(name, **({"encoders": True} if name == "flux" else {}))
    call = {key: value for key, value in call.items() if "prompt" not in key}
    call |= {"prompt": "a red cat", "max_sequence_length": 6}
    if name == "sd3":
        parts = {"text_encoder_3": t5(), "tokenizer_3": tokenizer()}
        for suffix in ("", "_2"):
            config = t.CLIPTextConfig(**TEXT | {"hidden_size": 8}, projection_dim=8)
            parts |= {f"text_encoder{suffix}": t.CLIPTextModelWithProjection(config), f"tokenizer{suffix}": tokenizer()}
    elif name in ("flux2", "z_image"):
        parts = {"text_encoder": qwen3(), "tokenizer": tokenizer()}
        call |= {"max_sequence_length": 64} | ({"text_encoder_out_layers": (1,)} if name == "flux2" else {})
    else:
        parts = {} if name == "flux" else {"text_encoder": t5(), "tokenizer": tokenizer()}
    parts = {key: part.eval() if isinstance(part, torch.nn.Module) else part for key, part in parts.items()}
    pipe = type(pipe)(**pipe.components | parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe, call


# These are not in the contract suite. Each shows one unusual thing.


@register_apart
def hunyuan_image():
    """Its guidance is a component, and no argument of the call."""
    sizes = {"text_embed_dim": 16, "text_embed_2_dim": 16, "rope_axes_dim": (6, 6)}
    model = d.HunyuanImageTransformer2DModel(
        4, 4, **HEADS, **sizes, num_layers=1, num_single_layers=1, num_refiner_layers=1
    )
    vae = d.AutoencoderKLHunyuanImage(
        3, 3, 4, (32, 32), 1, spatial_compression_ratio=2, sample_size=16, scaling_factor=1.0
    )
    guider = d.AdaptiveProjectedMixGuidance(guidance_scale=4.0)
    pipe = d.HunyuanImagePipeline(flow(), vae, **NO_TEXT_2, transformer=model, guider=guider)
    second = {f"{name}_2": value for name, value in (embeds() | masks("embeds_mask")).items()}
    return pipe, embeds(**masks("embeds_mask"), **second, **SIZE)


@register_apart
def chrono_edit():
    """Its latent shrinks in mid-run."""
    parts, call = wan_i2v()
    pipe = d.ChronoEditPipeline(**{name: part for name, part in parts.components.items() if part is not None})
    return pipe, {**call, "num_frames": 13, "enable_temporal_reasoning": True, "num_temporal_reasoning_steps": 4}


@register_apart
def ltx2(own_scheduler=True):
    """It steps audio beside the video, with a scheduler of its own."""
    audio = {f"audio_{name}": value for name, value in HEADS.items()}
    audio |= {"audio_in_channels": 4, "audio_out_channels": 4, "audio_cross_attention_dim": 24}
    model = d.LTX2VideoTransformer3DModel(
        4, 4, **HEADS, **audio, cross_attention_dim=24, num_layers=1, caption_channels=16
    )
    vae = d.AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8,),
        decoder_block_out_channels=(8,),
        layers_per_block=(1,),
        decoder_layers_per_block=(1, 1),
        spatio_temporal_scaling=(True,),
        decoder_spatio_temporal_scaling=(True,),
        decoder_inject_noise=(False, False),
        downsample_type=("spatial",),
        upsample_residual=(False,),
        upsample_factor=(1,),
        patch_size=1,
    )
    audio_vae = d.AutoencoderKLLTX2Audio(4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "num_learnable_registers": None}
    sizes = {f"{side}_connector_{name}": value for side in ("video", "audio") for name, value in sizes.items()}
    connectors = d.LTX2TextConnectors(caption_channels=16, text_proj_in_factor=1, **sizes)
    vocoder = d.LTX2Vocoder(in_channels=16, hidden_channels=32)
    pipe = d.LTX2ConditionPipeline(
        flow(),
        vae,
        audio_vae,
        None,
        None,
        connectors,
        model,
        vocoder,
        audio_scheduler=flow() if own_scheduler else None,
    )
    return pipe, embeds(**masks(), height=32, width=32, num_frames=5)

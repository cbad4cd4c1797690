"""How often the demo follows its prompt: `python data/training/evaluate.py [--chunks 2] [--sheet clips.png]`."""

import argparse
from pathlib import Path

import torch
from PIL import Image

import clips
import holdover

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=2)
    parser.add_argument("--sheet", type=Path, help="save every seventh clip as a row of this picture")
    args = parser.parse_args()
    pipe, calls = holdover.demo()
    frames = args.chunks * calls[0]["num_latent_frames_per_chunk"]
    prompts = list(map(clips.prompt, clips.SCENES))
    videos = torch.from_numpy(holdover.run(pipe, calls[0], prompt=prompts, seed=1000, num_frames=frames).frames)
    wrong = {
        scene: seen for scene, video in zip(clips.SCENES, videos, strict=True) if (seen := clips.read(video)) != scene
    }
    for scene, seen in wrong.items():
        print(f"{clips.prompt(scene)}: {clips.prompt(seen) if seen else 'no clean moving shape'}")
    print(f"{len(videos) - len(wrong)} of {len(videos)} clips show the colour, shape and direction of their prompt")
    if args.sheet:
        rows = videos[::7].transpose(1, 2).flatten(2, 3).flatten(0, 1)
        Image.fromarray((rows * 255).round().byte().numpy()).save(args.sheet)

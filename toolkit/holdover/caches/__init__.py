"""What acts on a running pipeline. Nothing here imports the study or the widgets."""

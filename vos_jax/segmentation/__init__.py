"""The `segment` job: input masks, propagation, checkpointing and the output directory."""

"""Training samples: clips, patches, augmentation and batching."""

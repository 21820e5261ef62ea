"""Training of any network: `loop.run_training`, with the settings of `config.TrainConfig`."""

"""Convolutions, attention, resampling and precision: all that is tuned for a device."""

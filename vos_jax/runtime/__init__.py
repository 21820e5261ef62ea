"""Devices, hosts and caches, which training and evaluation share."""

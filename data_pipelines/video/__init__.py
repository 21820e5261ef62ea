"""Frames from video files and image directories, and overlay videos."""

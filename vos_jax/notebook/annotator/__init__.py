"""The notebook annotator: `widget` is a view of `session`, which runs the `segment` job."""

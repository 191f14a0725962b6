"""What follows a failure: finding its culprit on the target, and trying other settings. It calls the pipeline."""

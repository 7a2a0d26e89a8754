"""What the two Triton backends share."""

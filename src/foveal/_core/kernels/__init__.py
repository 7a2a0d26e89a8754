"""The backends, named as in `backend=`, and the contract that they share."""

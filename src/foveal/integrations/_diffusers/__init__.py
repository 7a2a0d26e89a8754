"""The inside of `foveal.integrations.diffusers`."""

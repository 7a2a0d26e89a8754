"""Public functions, their operators and autograd. Private: import the functions from `foveal`."""

"""From a call to a plan: Problem, Tiling, Plan. Private."""

"""From captures of ordinary traffic to rules that fit it. `tuner.tune` is the way in."""

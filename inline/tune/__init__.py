"""From captures of ordinary traffic to rules that fit it.

`tuner.tune` is the way in. It finds the servers (`services`), measures each rate (`survey`, `peaks`), leaves
attacks out (`suspects`, `attack_filter`), fits the keys (`limits`) and writes the file (`document`).
"""

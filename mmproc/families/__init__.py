"""All that mmproc knows of particular models: a row of `table.py` and a folder for each family.

In a folder, `pixels.py` sizes pictures and chooses frames. `tokens.py` lays them out in the prompt, names the
model's arguments, and reads what the model writes. `model.py` fits the model to the engine, unless one of
the adapters in `mmproc.models` does so as it is.
"""

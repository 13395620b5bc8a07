"""Programs that train real models with AdamHP. Installed as `adam_hp_recipes`."""

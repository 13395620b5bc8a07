workspace(name = "adam_hp_tf")

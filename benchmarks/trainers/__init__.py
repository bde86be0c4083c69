"""Stock trainers through `compile_trainer`, and every optimizer in `train_step`."""

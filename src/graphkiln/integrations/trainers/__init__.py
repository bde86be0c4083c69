"""`compile_trainer`: runs the steps of transformers' and Lightning's trainers through `train_step`."""

"""Finding which value of the model each tensor of the other side stands for."""

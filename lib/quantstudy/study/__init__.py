"""What is asked: the parameters, the machine and the model."""

"""Finding the batch norms that were folded into an ONNX file, from the weights that it was exported from.

Filter c of a folded convolution is the source's filter times scale / sqrt(variance + epsilon) of channel c. So filters
pair by direction, their ratio gives epsilon, and the bias checks the mean. No module here imports torch.
"""

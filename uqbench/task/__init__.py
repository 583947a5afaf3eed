"""The inputs and outputs of a network: geometry, labels and predictions. Nothing here imports torch."""

"""One token of a pretrained language model, for each contender of `benchmarks.generation`."""

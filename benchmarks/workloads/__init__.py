"""Models that benchmarks and slow tests share."""

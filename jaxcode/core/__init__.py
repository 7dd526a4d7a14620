"""What every method shares: the fit loop, input checks, linear algebra, batches and saving."""

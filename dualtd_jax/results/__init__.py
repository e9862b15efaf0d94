"""A sweep's results: collecting, summarising, storing and drawing them."""

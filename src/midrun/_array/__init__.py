"""Arrays with no framework: dtypes, slices, views of a shard's memory, and page-aligned host memory."""

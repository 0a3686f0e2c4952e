"""What a sweep keeps on disk or in S3."""

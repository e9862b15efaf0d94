"""Collecting a sweep's results, and storing them in a folder that can resume and grow."""

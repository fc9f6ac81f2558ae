"""Reads and writes model directories, indexes their training data and loads pretrained weights."""

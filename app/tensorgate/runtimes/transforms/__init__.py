"""Steps around a model of any format: decoding images, and labelling classes."""

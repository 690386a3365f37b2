"""scikit-learn, XGBoost and LightGBM: models that take a table and have the same few methods."""

"""Tables as analysts send them: CSV, Parquet, and the JSON that pandas writes."""

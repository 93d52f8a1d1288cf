"""The Learning page: in the Airflow UI, or as one HTML file."""

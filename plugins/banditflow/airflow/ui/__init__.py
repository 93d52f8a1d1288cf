"""What the plugin adds to Airflow's pages."""

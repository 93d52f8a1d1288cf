"""Trying banditflow out: labelled data replayed as traffic, with and without Airflow.

shuttle.csv.gz is Statlog (Shuttle), from the UCI Machine Learning Repository by way of the R package
mlbench: doi:10.24432/C5WS31, CC BY 4.0.
"""

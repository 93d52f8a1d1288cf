"""An experiment's YAML file, validated. Each module holds one section, or a few that belong together."""

"""An experiment's YAML file, validated. Each module is named after the section that it holds."""

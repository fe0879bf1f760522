"""The methods by which curation judges documents. The stages that apply them are in `pipeline/stages/`."""

"""All that dldepth knows of each torch operator."""

from dl_depth.engine.operators import families as families  # importing them fills the registry

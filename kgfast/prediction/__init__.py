"""Link prediction, auditing and triple classification on one knowledge graph."""

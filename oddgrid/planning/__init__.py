"""`--plan`: what a run or an evaluation would need of a machine that is not at hand."""

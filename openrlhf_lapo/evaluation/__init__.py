"""The evaluation protocol, its statistics, and reports beside the paper's figures."""

"""An inference engine for language models that writes its own CPU kernels."""

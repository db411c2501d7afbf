"""An extension of vLLM's worker, which makes its random weights send tokens to all experts, as Paceline's do."""

from typing import Any


class EvenRouting:
    model_runner: Any

    def even_out_routing(self) -> None:
        """A random bias outweighs a router's scores. Gemma 4's random factors shrink the routers' inputs to zero."""
        for name, tensor in self.model_runner.model.state_dict().items():
            if name.endswith("bias"):
                tensor.zero_()
            elif name.endswith("layer_scalar"):
                tensor.fill_(1)

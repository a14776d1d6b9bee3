"""Runs a language model's linear layers in each recipe, on its own activations, and prints the error and the route.

python examples/model_layers.py [MODEL] [--layers 7]

MODEL is a Hugging Face name or a local model folder. Needs the package's `examples` extra.
"""

import argparse

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import gemm_backends as gb

# The scalings of the activations and of the weights.
RECIPES = {
    "tensorwise": ("tensorwise", "tensorwise"),
    "rowwise": ("rowwise", "rowwise"),
    "blockwise": ("1x128", "128x128"),
    "mxfp8": ("mxfp8", "mxfp8"),
}
# From the first paragraph of Darwin's "On the Origin of Species" (1859), which is in the public domain.
TEXT = (
    "When on board H.M.S. Beagle, as naturalist, I was much struck with certain facts in the distribution of the "
    "inhabitants of South America, and in the geological relations of the present to the past inhabitants of that "
    "continent. These facts seemed to me to throw some light on the origin of species."
)


def record_layers(source: str, device: str) -> dict[str, tuple[torch.nn.Linear, Tensor]]:
    """Each linear layer of the model, with the input that it gets on `TEXT`."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).to(device)
    tokens = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids.to(device)
    layers = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda layer, inputs, name=name: layers.update({name: (layer, inputs[0])}))
    model(tokens)
    return layers


def relative_error(result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> float:
    wanted = torch.nn.functional.linear(x.double(), weight.double(), None if bias is None else bias.double())
    return float((result - wanted).norm() / wanted.norm())


def report(name: str, layer: torch.nn.Linear, x: Tensor) -> None:
    print(f"\n{name}: M x N x K = {x.shape[:-1].numel()} x {layer.out_features} x {layer.in_features}")
    for recipe, (activations, weight_scaling) in RECIPES.items():
        weight = gb.prepare(gb.quantize(layer.weight, weight_scaling))
        options = {"activations": activations, "out_dtype": torch.float32}
        y = gb.linear(x, weight, layer.bias, **options)

        route = gb.explain_linear(x, weight, layer.bias, **options).backend
        total = relative_error(y, x, layer.weight, layer.bias)
        operands = (operand.dequantize(torch.float64) for operand in (gb.quantize(x, activations), weight))
        product = relative_error(y, *operands, layer.bias)
        print(f"  {recipe:<11} {route:<10} error {total:.2e}, of which the product's own {product:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=7, help="how many linear layers to run; 0 for all")
    arguments = parser.parse_args()
    if arguments.layers < 0:
        parser.error(f"--layers is {arguments.layers}; wanted 0 or more")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{arguments.model} on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    with torch.inference_mode():
        try:
            layers = record_layers(arguments.model, device)
        except (OSError, ValueError) as error:
            raise SystemExit(f"error: cannot load {arguments.model}: {str(error).splitlines()[0]}") from error
        for name in list(layers)[: arguments.layers or None]:
            report(name, *layers[name])


if __name__ == "__main__":
    main()

# math-l-reg on an elastic canvas. Not yet validated at full scale.
extends: math-l-reg
paper: null
init: {recipe: gsm8k-l-fast}
elastic: {canvases: [320, 448, 576, 768]}

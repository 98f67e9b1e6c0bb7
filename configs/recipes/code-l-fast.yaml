# code-l-reg on an elastic canvas. Not yet validated at full scale.
extends: code-l-reg
paper: null
elastic: {canvases: [320, 448, 576, 768]}

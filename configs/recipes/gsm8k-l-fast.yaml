# gsm8k-l-reg on an elastic canvas. Not yet validated at full scale.
extends: gsm8k-l-reg
paper: null
elastic: {canvases: [192, 256, 320, 448, 640]}
eval:
  main: {analysis: null}

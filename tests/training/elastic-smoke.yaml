extends: smoke
elastic: {canvases: [86, 92, 98], fit: 0.3, loose_prob: 0.3, cut_prob: 0.5}

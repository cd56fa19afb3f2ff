{-# OPTIONS --cubical --safe #-}
-- A decoder with a witness for each relation takes equal words to homotopic curves.
module Witnesses where

open import Prelude
open import Words

-- Curves, their concatenation, and an equivalence that it respects.
record Curves : Type₁ where
  infixr 6 _⊕_
  infix 4 _≈_
  field
    Curve : Type
    still : Curve
    _⊕_ : Curve → Curve → Curve
    _≈_ : Curve → Curve → Type
    stay : ∀ {c} → c ≈ c
    undo : ∀ {c d} → c ≈ d → d ≈ c
    then : ∀ {c d e} → c ≈ d → d ≈ e → c ≈ e
    beside : ∀ {c d c′ d′} → c ≈ c′ → d ≈ d′ → c ⊕ d ≈ c′ ⊕ d′
    unit : ∀ c → still ⊕ c ≈ c
    assoc : ∀ c d e → (c ⊕ d) ⊕ e ≈ c ⊕ (d ⊕ e)

module Decoder (curves : Curves) {G : Type} (loop : Letter G → Curves.Curve curves) where
  open Curves curves

  decode : Word G → Curve
  decode = foldr (λ x curve → loop x ⊕ curve) still

  composes : ∀ u v → decode (u ++ v) ≈ decode u ⊕ decode v
  composes [] v = undo (unit (decode v))
  composes (x ∷ u) v = then (beside stay (composes u v)) (undo (assoc (loop x) (decode u) (decode v)))

  module _ {R : Relations G} (retracts : ∀ x → decode (x ∷ inverse x ∷ []) ≈ still)
    (witness : ∀ {u v} → R u v → decode u ≈ decode v) where

    respects : ∀ {u v} → Equal R u v → decode u ≈ decode v
    respects same = stay
    respects (turned p) = undo (respects p)
    respects (chained p q) = then (respects p) (respects q)
    respects (joined {u} {v} {u′} {v′} p q) =
      then (composes u v) (then (beside (respects p) (respects q)) (undo (composes u′ v′)))
    respects (cancelled x) = retracts x
    respects (related r) = witness r

-- The loops at a point of any type are such curves.
loopsAt : {X : Type} → X → Curves
loopsAt x = record
  { Curve = x ≡ x ; still = refl ; _⊕_ = _∙_ ; _≈_ = _≡_
  ; stay = refl ; undo = sym ; then = _∙_ ; beside = λ p q i → p i ∙ q i
  ; unit = refl-∙ ; assoc = ∙-assoc
  }

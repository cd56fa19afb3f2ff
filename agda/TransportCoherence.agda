{-# OPTIONS --cubical --safe #-}
-- Theorem 3.3: the transport decoder is a strict monoidal functor, whatever loop each letter is given.
module TransportCoherence where

open import Prelude
open import Words

module _ {Token Point : Type} (loop : Token → List Point) where

  decode : List Token → List Point
  decode = foldr (λ x curve → loop x ++ curve) []

  unit : decode [] ≡ []
  unit = refl

  composition : ∀ u v → decode (u ++ v) ≡ decode u ++ decode v
  composition [] v = refl
  composition (x ∷ u) v = cong (loop x ++_) (composition u v) ∙ sym (++-assoc (loop x) (decode u) (decode v))

-- A loop is kept without its last point, which is its first. Run backwards, it starts there too.
backwards : {Point : Type} → List Point → List Point
backwards [] = []
backwards (start ∷ rest) = start ∷ foldl (λ done point → point ∷ done) [] rest

withInverses : {G Point : Type} → (G → List Point) → Letter G → List Point
withInverses loop (go g) = loop g
withInverses loop (back g) = backwards (loop g)

private
  loop : Two → List Nat
  loop α = 0 ∷ 1 ∷ 2 ∷ []
  loop β = 0 ∷ 3 ∷ 4 ∷ []

example : decode (withInverses loop) (go β ∷ back α ∷ []) ≡ 0 ∷ 3 ∷ 4 ∷ 0 ∷ 2 ∷ 1 ∷ []
example = refl

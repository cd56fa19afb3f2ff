{-# OPTIONS --cubical --safe #-}
-- The torus as a higher inductive type. Transport along its two loops commutes.
module Torus where

open import Prelude
open import Covers
open import Integers
open import Words

data Torus : Type where
  base : Torus
  a b : base ≡ base
  surface : PathP (λ i → a i ≡ a i) b b

-- In every family. The path runs through the square: along b at a i, between the two parts of a.
transports-commute : (P : Torus → Type) (x : P base)
  → subst P b (subst P a x) ≡ subst P a (subst P b x)
transports-commute P x i =
  transp (λ k → P (a (~ i ∨ k))) (~ i) (subst P (surface (~ i)) (transp (λ k → P (a (~ i ∧ k))) i x))

-- A family in which the two transports move different things, so the theorem is not about identities.
Sheets : Torus → Type
Sheets base = Bool × Bool
Sheets (a i) = flipping i × Bool
Sheets (b j) = Bool × flipping j
Sheets (surface i j) = flipping i × flipping j

a-moves : subst Sheets a (true , true) ≡ (false , true)
a-moves = refl

b-moves : subst Sheets b (true , true) ≡ (true , false)
b-moves = refl

a≢b : ¬ a ≡ b
a≢b p = true≢false λ i → snd (subst Sheets (p i) (true , true))

-- The normal form of a word is its two winding numbers.
data Commuting : Relations Two where
  commuting : Commuting (go α ∷ go β ∷ []) (go β ∷ go α ∷ [])

wind : Letter Two → Int × Int → Int × Int
wind (go α) (m , n) = up m , n
wind (back α) (m , n) = down m , n
wind (go β) (m , n) = m , up n
wind (back β) (m , n) = m , down n

normal : Word Two → Int × Int
normal = foldr wind (pos 0 , pos 0)

normal-respects : ∀ {u v} → Equal Commuting u v → normal u ≡ normal v
normal-respects p = Action.alike wind undoes (λ { commuting _ → refl }) p _
  where
  undoes : ∀ x s → wind x (wind (inverse x) s) ≡ s
  undoes (go α) (m , n) i = up-down m i , n
  undoes (back α) (m , n) i = down-up m i , n
  undoes (go β) (m , n) i = m , up-down n i
  undoes (back β) (m , n) i = m , down-up n i
